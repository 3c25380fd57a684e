import sys

from fmhagen.cli import main

sys.exit(main())
