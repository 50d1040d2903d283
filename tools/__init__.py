"""Tools for developing and checking Pipeloom. They are not part of the package."""
