"""`python -m sgdjax` is the `sgdjax` command."""

from sgdjax.cli import main

if __name__ == "__main__":
    main()
