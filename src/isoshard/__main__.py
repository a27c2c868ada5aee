"""`python -m isoshard`, which is also how torchrun starts the commands."""

from isoshard.cli import main

if __name__ == "__main__":
    main()
