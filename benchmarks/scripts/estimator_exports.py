"""estimator_exports DIRECTORY [PATTERN ...] fits and exports the estimators whose names match.

Beside each NAME.onnx, NAME.json holds the source library's scores and labels on every coalition of some
rows, and whether plain onnxruntime reproduces them.
"""

import json
import re
import sys
import warnings
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnxmltools
import onnxruntime
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx

from benchmarks.scripts.estimator_cases import FEATURE_COUNT, FEATURES, QUERIES, TARGETS, list_cases

EXPLAINED_ROW_COUNT = 8
RTOL = 1e-3
COALITIONS = (np.arange(2**FEATURE_COUNT)[:, None] >> np.arange(FEATURE_COUNT)) % 2 == 1


def get_features(case):
    is_categorical = type(case.estimator).__name__ == "CategoricalNB"
    return (FEATURES * 2).astype(np.int64) if is_categorical else FEATURES


def fit_estimator(case):
    features, target = get_features(case), TARGETS[case.task]
    if (case.library, case.task) == ("XGBoost", "interval"):  # only `train` takes intervals
        matrix = xgboost.DMatrix(features, label_lower_bound=target[:, 0], label_upper_bound=target[:, 1])
        booster = xgboost.train(case.estimator.get_xgb_params(), matrix, case.estimator.n_estimators)
        case.estimator.load_model(booster.save_raw())
        return
    queries = {"XGBoost": {"qid": QUERIES}, "LightGBM": {"group": np.bincount(QUERIES)}}
    parameters = queries.get(case.library, {"group_id": QUERIES}) if "ranking" in case.task else {}
    case.estimator.fit(features, target, **parameters)


def export_estimator(case, path):
    input_types = [("input", FloatTensorType([None, FEATURE_COUNT]))]
    match case.library:
        case "scikit-learn":
            options = {id(case.estimator): case.options} if case.options else None
            opsets = {"": 21, "ai.onnx.ml": 3}
            onnx.save(to_onnx(case.estimator, get_features(case)[:1], options=options, target_opset=opsets), path)
        case "XGBoost":
            source = case.estimator.get_booster() if "ranking" in case.task else case.estimator
            onnx.save(onnxmltools.convert_xgboost(source, initial_types=input_types), path)
        case "LightGBM":
            model = onnxmltools.convert_lightgbm(case.estimator, initial_types=input_types, **case.options)
            onnx.save(model, path)
        case "CatBoost":
            case.estimator.save_model(str(path), format="onnx")


def compute_raw_scores(case, points):
    """The scores before the link or the vote, where `decision_function` doesn't give them."""
    estimator = case.estimator
    parameters = {
        "XGBoost": {"output_margin": True},
        "LightGBM": {"raw_score": True},
        "CatBoost": {} if "ranking" in case.task else {"prediction_type": "RawFormulaVal"},
    }
    if case.library in parameters:
        return estimator.predict(points, **parameters[case.library])
    if hasattr(estimator, "out_activation_"):
        estimator = deepcopy(estimator)
        estimator.out_activation_ = "identity"
        return estimator._forward_pass_fast(points)
    if case.task == "clustering":
        is_mixture = hasattr(estimator, "predict_proba")
        return estimator._estimate_weighted_log_prob(points) if is_mixture else -estimator.transform(points)
    if type(estimator).__name__ == "AdaBoostClassifier":  # the argument of its softmax
        return estimator.decision_function(points) / (estimator.n_classes_ - 1)
    if type(estimator).__name__ == "IsolationForest":  # its relative path length
        return -np.log2(-estimator.score_samples(points))
    if getattr(estimator, "ensemble", None) is False:  # the arguments of its calibrating sigmoids
        [calibrated] = estimator.calibrated_classifiers_
        slopes, intercepts = np.transpose([(sigmoid.a_, sigmoid.b_) for sigmoid in calibrated.calibrators])
        return -(slopes * calibrated.estimator.decision_function(points) + intercepts)
    if getattr(estimator, "voting", None) == "hard":
        return np.eye(len(estimator.classes_))[estimator.transform(points)].mean(axis=1)
    if hasattr(estimator, "predict_joint_log_proba"):
        return estimator.predict_joint_log_proba(points)
    return None


def compute_scores(case, points, classes):
    """Each of the library's scores as [point, column]. With `classes`, column i rises with class i."""
    if classes or case.task == "multilabel":
        methods = ["predict_proba", "decision_function"]
    else:
        methods = ["decision_function", "score_samples"] if case.task == "outlier" else ["predict"]
    if type(case.estimator).__name__ == "BaggingClassifier":
        methods.remove("decision_function")  # a mean of margins, which its probabilities don't derive from
    scores = {"raw": compute_raw_scores(case, points)}
    for method in methods:
        if hasattr(case.estimator, method):
            scores[method] = getattr(case.estimator, method)(points)
    if getattr(case.estimator, "decision_function_shape", None) == "ovo" and len(classes) > 2:
        scores["pairwise"] = scores["decision_function"]
        one_vs_rest = deepcopy(case.estimator).set_params(decision_function_shape="ovr")
        scores["decision_function"] = one_vs_rest.decision_function(points)
    matrices = {name: to_matrix(score, len(points)) for name, score in scores.items() if score is not None}
    if len(classes or ()) == 2:
        return {name: np.hstack([-m, m]) if m.shape[1] == 1 else m for name, m in matrices.items()}
    return matrices


def to_matrix(output, point_count):
    """From an array, a ZipMap's dictionaries, or one array for each target."""
    if isinstance(output, list):
        is_zipmap = isinstance(output[0], dict)
        output = [list(row.values()) for row in output] if is_zipmap else np.hstack(output)
    elif output.ndim == 3 and len(output) != point_count:
        output = np.hstack(output)
    return np.asarray(output, np.float64).reshape(point_count, -1)


def compare_export(path, points, scores, labels):
    """What plain onnxruntime gets wrong. Column order and sign are the export's own choice."""
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {session.get_inputs()[0].name: points})
    source_columns = np.hstack(list(scores.values())).T
    source_columns = np.vstack([source_columns, -source_columns, 1 - source_columns])
    tolerances = RTOL * np.maximum(np.ptp(source_columns, axis=1), RTOL)
    differences = {}
    for declared, output in zip(session.get_outputs(), outputs, strict=True):
        if "float" in declared.type or "double" in declared.type:
            for column in to_matrix(output, len(points)).T:
                if not (abs(source_columns - column).max(axis=1) <= tolerances).any():
                    differences["scores"] = "the scores differ"
        elif labels and np.ravel(output).astype(str).tolist() != labels:
            differences["labels"] = "the labels differ"
    return differences


def create_reference(case, path):
    features = get_features(case)
    rows, baseline = features[:EXPLAINED_ROW_COUNT], features[EXPLAINED_ROW_COUNT]
    points = np.where(COALITIONS, rows[:, None], baseline).reshape(-1, FEATURE_COUNT)
    classes = labels = None
    if case.task == "clustering" or (case.task.startswith(("binary", "multiclass")) and "rank" not in case.task):
        classes = [str(label) for label in getattr(case.estimator, "classes_", range(3))]
        labels = np.ravel(case.estimator.predict(points)).astype(str).tolist()
    scores = compute_scores(case, points, classes)
    try:
        differences = compare_export(path, points, scores, labels)
    except Exception as error:  # onnxruntime's errors share no narrower base
        differences = {"runtime": f"onnxruntime raises {type(error).__name__}"}
    scores.pop("pairwise", None)
    return {
        "rows": rows.tolist(),
        "baseline": baseline.tolist(),
        "classes": classes,
        "labels": labels and labels[len(COALITIONS) - 1 :: len(COALITIONS)],
        "scores": {name: m.reshape(len(rows), len(COALITIONS), -1).tolist() for name, m in scores.items()},
        "export_differences": differences,
    }


def summarize_error(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def process_case(case, directory):
    """None for a name in CatBoost's list that is a metric, not an objective."""
    record = {"library": case.library, "task": case.task}
    path = directory / f"{case.name}.onnx"
    try:
        fit_estimator(case)
    except Exception as error:
        is_metric = re.search("Invalid loss_function|Unknown loss function", str(error))
        return None if is_metric else record | {"fit_error": summarize_error(error)}
    try:
        export_estimator(case, path)
    except Exception as error:
        return record | {"export_error": summarize_error(error)}
    return record | create_reference(case, path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    directory, patterns = Path(sys.argv[1]), sys.argv[2:] or ["*"]
    directory.mkdir(exist_ok=True)
    for case in list_cases():
        is_selected = any(fnmatchcase(case.name, pattern) for pattern in patterns)
        if is_selected and (record := process_case(case, directory)):
            (directory / f"{case.name}.json").write_text(json.dumps(record))
