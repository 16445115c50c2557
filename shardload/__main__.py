import sys

from shardload.cli.main import main

sys.exit(main())
