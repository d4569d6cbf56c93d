"""Loading text as if a user had saved it."""

import sgdjax as sj


def saved(folder, text, name="data.csv"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def loaded(folder, text, name="data.csv", **options):
    return sj.datasets.load(saved(folder, text, name), **options)
