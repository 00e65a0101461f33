"""Entry point for `python -m tsvr_cli`."""

from tsvr_cli.cli.main import main

if __name__ == "__main__":
    main()
