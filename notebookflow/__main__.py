"""`python -m notebookflow` is the `notebookflow` command."""

from notebookflow.cli.archives import app

if __name__ == "__main__":
    app(prog_name="notebookflow")
