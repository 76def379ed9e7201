import sys

from pintpot.cli import main

sys.exit(main())
