"""The candidates that a tuning tried, which its result keeps as text."""

import json

import numpy as np
import pandas as pd

from sgdjax.results.comparisons import Results, named_results


def trials(results: Results) -> pd.DataFrame:
    """All that `sj.tune` tried: a row for each candidate in each race, in order.

    Args:
        results: What `sj.tune` returned, or a dict of such results by data set.

    Returns:
        The `method`, the `batch_size` and the searched settings; the `stage`, which is "scout",
        "race", "rejected" or "confirm"; the number of `seeds`, and the `first_seed`, which tells
        one race's from another's; the `steps`, and the `gradient_evaluations` of all the seeds; the
        metric's mean `value` at the end and whether a run `diverged`; and, with a target, the
        `steps_to_target`.
    """
    tables = []
    for data, method, result in named_results(results):
        if "trials" not in result.attrs:
            raise ValueError(f"The result of {method!r} has no trials: it is not from sj.tune.")
        table = pd.DataFrame(json.loads(result.attrs["trials"]))
        sizes = np.atleast_1d(result["batch_size"]).tolist()
        if "batch_size" in result.dims:
            sizes += json.loads(result.attrs.get("dropped_batch_sizes", "[]"))
        table = table[table["batch_size"].isin(sizes)]
        names = {"data": data, "method": method} if data else {"method": method}
        tables.append(table.assign(**names)[[*names, *table]])
    return pd.concat(tables, ignore_index=True)
