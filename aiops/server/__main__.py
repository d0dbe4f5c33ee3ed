import sys

from aiops.server.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], "python -m aiops.server"))
