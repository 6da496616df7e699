"""`python -m perdure`."""

from perdure.serving.cli import main

if __name__ == "__main__":
    main()
