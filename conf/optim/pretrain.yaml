# The schema's own defaults: warm-up, then a cosine down to a tenth.
decay_style: cosine
