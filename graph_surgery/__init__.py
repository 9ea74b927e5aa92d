"""From a framework's model to a bundle: export, find the lookups, move the tables out, fuse."""
