"""Starting, watching and ending the ranks."""

from conf.moves import released_names

__getattr__ = released_names(__name__)
