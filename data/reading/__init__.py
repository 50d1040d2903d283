"""Finding text files, and reading their documents."""
