# The schema's own defaults: a Llama that learns something in a minute on a laptop.
family: llama
