- id: fmhagen-check
  name: generated kernels match their specs
  entry: fmhagen build --check
  args: [specs]
  # Modules change with fmhagen's version, so this uses the one that the project has installed.
  language: system
  pass_filenames: false
  always_run: true
