"""A checkpoint holds the names of a plug-in's family and parts, and never its code."""

from dataclasses import replace

from checkpoint.manifest import Manifest, shape_difference
from conf.errors import UserError
from conf.messages import shown, some
from model.families import Catalog


def with_catalog(
    manifest: Manifest, catalog: Catalog | None, option: str = "plugins=[FILE]"
) -> Manifest:
    """The manifest with a model that can be built. `option` is how the user names a plug-in."""
    state, catalog = manifest.state, catalog or Catalog()
    theirs = some([str(name) for name in state.config.get("plugins", [])])
    if missing := catalog.missing(state.architecture):
        raise UserError(
            f"the checkpoint {manifest.folder} needs a plug-in for {shown(' and '.join(missing))}\n"
            f"Its run had these plug-ins: {theirs}. If you trust them, add {option}."
        )
    architecture = replace(state.architecture, catalog=catalog)
    if difference := shape_difference(manifest.shapes, architecture):
        raise UserError(
            f"the plug-ins build another model than {manifest.folder} holds: {difference}\n"
            f"Use them as they were when it was saved: {theirs}."
        )
    return replace(manifest, state=replace(state, architecture=architecture))
