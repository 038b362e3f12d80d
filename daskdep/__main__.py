"""`python -m daskdep`."""

from daskdep.cli import main

if __name__ == "__main__":
    main()
