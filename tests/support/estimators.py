"""A data frame with every kind of column, and the comparison of a result with its library."""

import numpy as np
import pandas as pd

XGBOOST = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "enable_categorical": True}
LIGHTGBM = {"n_estimators": 8, "num_leaves": 8, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5, "cat_smooth": 1}
CATBOOST = {"iterations": 8, "depth": 3, "thread_count": 1, "verbose": False, "allow_writing_files": False}


def create_frame(row_count=300, seed=0):
    """Return the frame and a numeric label. `grade` has integer categories that are not their own codes."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 70, row_count),
            "net income": np.where(rng.random(row_count) < 0.15, np.nan, rng.normal(size=row_count)),
            "job": pd.Categorical(rng.choice(["None", "café", "part-time", "zoo", None], row_count)),
            "grade": pd.Categorical(rng.choice([35, 10, 20], row_count), categories=[35, 10, 20]),
        }
    )
    label = (frame["age"] > 40) * (frame["job"] == "part-time") + (frame["grade"] == 20) * frame["net income"].fillna(2)
    return frame, (label + frame["job"].isna() - (frame["job"] == "None")).to_numpy(float)


def compute_synergies(predict, row, baseline):
    """Return each set's Möbius coefficient, from `predict` on data frames that pandas mixes. Both have one row."""
    both, names = pd.concat([baseline, row], ignore_index=True), list(row.columns)
    masks = np.arange(2 ** len(names))
    mixed = {name: both[name].iloc[masks >> index & 1].reset_index(drop=True) for index, name in enumerate(names)}
    values = np.array(predict(pd.DataFrame(mixed)), float)
    for index in range(len(names)):
        members = masks[masks >> index & 1 == 1]
        values[members] -= values[members ^ 1 << index]
    return {tuple(name for index, name in enumerate(names) if mask >> index & 1): values[mask] for mask in masks[1:]}
