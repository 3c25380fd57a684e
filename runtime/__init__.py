"""From a generated module to a launch: compiling, caching, bundles and tensor checks. It knows nothing of specs."""
