#!/bin/sh
# Overrides train; a bare word first, such as `plan` or `export`, names another command.
case "${1-}" in
    "" | *[!a-z]*) exec pipeloom train "$@" ;;
    *) exec pipeloom "$@" ;;
esac
