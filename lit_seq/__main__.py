"""Run the ``lit-seq`` command as ``python -m lit_seq``."""

from lit_seq.cli import main

if __name__ == "__main__":
    main()
