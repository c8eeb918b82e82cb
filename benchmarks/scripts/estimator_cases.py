"""The estimators of the sweep, enumerated from the converters' and the libraries' own registries."""

import inspect
import re
from dataclasses import dataclass, field

import catboost
import lightgbm
import numpy as np
import xgboost
from onnxmltools.convert.lightgbm._parse import lightgbm_operator_name_map
from onnxmltools.convert.xgboost._parse import xgboost_operator_name_map
from skl2onnx._supported_operators import sklearn_operator_name_map
from skl2onnx.common._registration import get_converter
from sklearn.base import clone
from sklearn.feature_selection import SelectorMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import get_tags

ROW_COUNT, FEATURE_COUNT, QUERY_COUNT = 240, 4, 12
_random = np.random.default_rng(0)
FEATURES = _random.uniform(0, 2, (ROW_COUNT, FEATURE_COUNT)).astype(np.float32)
QUERIES = np.arange(ROW_COUNT) * QUERY_COUNT // ROW_COUNT
_signal = FEATURES @ [1, -0.8, 0.5, 0.3] + (FEATURES[:, 0] - 1) * (FEATURES[:, 1] - 1)
_noisy = _signal + _random.normal(0, 0.5, ROW_COUNT)
_binary = (_noisy > np.quantile(_noisy, 0.45)).astype(int)
_ternary = np.digitize(_noisy, np.quantile(_noisy, [0.3, 0.62]))
_positive = np.exp(_noisy / 2)
TARGETS = {
    "binary": _binary,
    "binary-string": np.array(["yes", "no"])[_binary],
    "binary-integer": np.array([7, -3])[_binary],
    "multiclass": _ternary,
    "multiclass-string": np.array(["low", "medium", "high"])[_ternary],
    "multiclass-integer": np.array([30, 1, 2])[_ternary],
    "multilabel": np.column_stack([_binary, FEATURES[:, 2] + _noisy / 4 > 1.2]).astype(int),
    "regression": _positive,
    "fraction": _positive / (1 + _positive),
    "multioutput": np.column_stack([_positive, FEATURES[:, 2] - _noisy]),
    "interval": np.column_stack([_positive, _positive + 1]),
    "ranking": _ternary,
    "binary-ranking": _binary,
    "outlier": None,
    "clustering": None,
}
LABELED_TASKS = ["binary-string", "binary-integer", "multiclass-string", "multiclass-integer"]


@dataclass
class Case:
    library: str
    variant: str
    estimator: object
    task: str
    options: dict = field(default_factory=dict)
    """Of the converter."""

    @property
    def name(self):
        options = (key if value else f"no-{key}" for key, value in self.options.items())
        parts = (type(self.estimator).__name__, self.variant, self.task, *options)
        return ".".join(re.sub(r"[^\w=-]", "-", part) for part in parts if part)


def list_cases():
    yield from _list_sklearn_cases()
    yield from _list_booster_cases()
    for depth in (1, 3):  # stumps are additive on the link
        yield from _list_xgboost_objectives(depth)
        yield from _list_lightgbm_objectives(depth)
        yield from _list_catboost_objectives(depth)


SKLEARN_PARAMETERS = {
    "n_estimators": 8,
    "random_state": 0,
    "n_clusters": 3,
    "n_components": 3,
    "novelty": True,
    "hidden_layer_sizes": (8,),
    "radius": 1.5,
    "threshold": 0.7,
    "binarize": 1.0,
}
"""Given to each estimator that has the parameter: small models, none of them constant."""
_STUMPS = {"max_depth": 1}
SKLEARN_VARIANTS = {
    "AdaBoostClassifier": [{"estimator": LogisticRegression()}],
    "BaggingClassifier": [{"estimator": LogisticRegression()}],
    "BaggingRegressor": [{"estimator": Ridge()}],
    "CalibratedClassifierCV": [{"ensemble": False}, {"method": "isotonic"}, {"method": "temperature"}],
    "GradientBoostingClassifier": [_STUMPS, _STUMPS | {"loss": "exponential"}],
    "GradientBoostingRegressor": [_STUMPS | {"loss": loss} for loss in ("squared_error", "huber")],
    "HistGradientBoostingClassifier": [_STUMPS],
    "HistGradientBoostingRegressor": [_STUMPS | {"loss": loss} for loss in ("poisson", "gamma")],
    "KNeighborsClassifier": [{"weights": "distance"}],
    "MLPRegressor": [{"loss": "poisson"}],
    "NuSVC": [{"probability": True}, {"decision_function_shape": "ovo"}],
    "OneClassSVM": [{"kernel": "linear"}],
    "SGDClassifier": [{"loss": "log_loss"}, {"loss": "modified_huber"}],
    "SVC": [{"probability": True}, {"decision_function_shape": "ovo"}, {"kernel": "linear"}],
    "SVR": [{"kernel": "linear"}],
    "TweedieRegressor": [{"power": 1.5}],
    "VotingClassifier": [{"voting": "soft"}],
}
"""Parameters that change the exported graph's link, columns or additivity."""


def _list_sklearn_cases():
    for estimator_type, operator in sklearn_operator_name_map.items():
        is_selector = issubclass(estimator_type, SelectorMixin)  # exported as its `transform`
        if is_selector or not hasattr(estimator_type, "predict") or estimator_type.__name__.startswith("_"):
            continue
        has_zipmap = "zipmap" in (get_converter(operator).get_allowed_options() or ())
        for default in _create_sklearn_estimators(estimator_type):
            for parameters in [{}, *SKLEARN_VARIANTS.get(estimator_type.__name__, [])]:
                variant = "-".join(f"{key}={str(value).rstrip('()')}" for key, value in parameters.items())
                estimator = clone(default).set_params(**parameters)
                for task in _list_tasks(estimator):
                    for options in _list_options(task) if has_zipmap else [{}]:
                        yield Case("scikit-learn", variant, clone(estimator), task, options)


def _create_sklearn_estimators(estimator_type):
    """A meta-estimator that takes either gets a classifier and a regressor."""
    name, signature = estimator_type.__name__, inspect.signature(estimator_type).parameters
    parameters = {key: value for key, value in SKLEARN_PARAMETERS.items() if key in signature}
    if "alpha" in signature and re.search("Lasso|ElasticNet|Quantile|Poisson|Gamma|Tweedie", name):
        parameters["alpha"] = 0.01
    if "max_iter" in signature and name.startswith("Hist"):
        parameters["max_iter"] = 8
    if name == "LinearDiscriminantAnalysis":
        del parameters["n_components"]
    if name == "VotingClassifier":
        parameters["flatten_transform"] = False  # skl2onnx requires it
    required = [key for key, parameter in signature.items() if parameter.default is parameter.empty]
    classifiers = LogisticRegression(), DecisionTreeClassifier(max_depth=3, random_state=0)
    regressors = Ridge(), DecisionTreeRegressor(max_depth=3, random_state=0)
    if "Classifier" in name:
        members = [classifiers]
    else:
        members = [regressors] if "Regressor" in name or not required else [classifiers, regressors]
    for linear, tree in members:
        arguments = {
            "estimator": linear,
            "estimators": [("linear", linear), ("tree", tree)],
            "steps": [("scale", StandardScaler()), ("linear", linear)],
            "param_grid": {"tol": [1e-3, 1e-4]},
        }
        yield estimator_type(**parameters, **{key: arguments[key] for key in required})


def _list_tasks(estimator):
    tags = get_tags(estimator)
    is_single, is_multiple = tags.target_tags.single_output, tags.target_tags.multi_output
    match tags.estimator_type:
        case "classifier":
            tasks = LABELED_TASKS if tags.classifier_tags.multi_class else LABELED_TASKS[:2]
            supported = dict.fromkeys(tasks, is_single)
            supported["multilabel"] = is_multiple or tags.classifier_tags.multi_label
        case "outlier_detector":
            supported = {"outlier": True}
        case "clusterer" | "density_estimator":
            supported = {"clustering": True}
        case _:
            supported = {"regression": is_single, "multioutput": is_multiple}
    return [task for task, is_supported in supported.items() if is_supported]


def _list_options(task):
    if task in LABELED_TASKS:
        return [{"zipmap": True}, {"zipmap": False}]
    return [{"zipmap": False}] if task == "multilabel" else [{}]


_XGBOOST = {"n_estimators": 8, "n_jobs": 1}
_LIGHTGBM = {"n_estimators": 8, "n_jobs": 1, "verbose": -1, "min_child_samples": 5}
_CATBOOST = {"iterations": 8, "thread_count": 1, "logging_level": "Silent", "allow_writing_files": False}


def _list_booster_cases():
    """Each estimator class with its default objective, and each kind of label that it accepts."""
    for estimator_type in xgboost_operator_name_map:
        is_classifier = "Classifier" in estimator_type.__name__
        for task in ("binary", "multiclass", "multilabel") if is_classifier else ("regression", "multioutput"):
            yield Case("XGBoost", "", estimator_type(**_XGBOOST), task)
    for estimator_type in {*lightgbm_operator_name_map, lightgbm.LGBMRanker}:
        tasks = {"LGBMClassifier": LABELED_TASKS, "LGBMRanker": ["ranking"]}
        for task in tasks.get(estimator_type.__name__, ["regression"]):
            for options in _list_options(task):
                yield Case("LightGBM", "", estimator_type(**_LIGHTGBM), task, options)
    for task in LABELED_TASKS:
        yield Case("CatBoost", "", catboost.CatBoostClassifier(**_CATBOOST), task)


def _find_task(objective, patterns):
    return next((task for pattern, task in patterns.items() if re.search(pattern, objective)), "regression")


def _select_estimator_type(task, classifier, regressor, ranker):
    if "ranking" in task:
        return ranker
    return classifier if task.startswith(("binary", "multiclass", "multilabel")) else regressor


def _list_xgboost_objectives(depth):
    try:
        xgboost.XGBRegressor(objective="?").fit(FEATURES, _positive)
    except xgboost.core.XGBoostError as error:  # the only listing of its registry
        objectives = re.findall(r"Objective candidate: (\S+)", str(error))
    tasks = {"^binary": "binary", "^multi": "multiclass", "^rank": "binary-ranking", "logistic": "fraction"}
    required = {"reg:quantileerror": {"quantile_alpha": 0.3}, "reg:expectileerror": {"expectile_alpha": 0.3}}
    for objective in sorted(objectives):
        task = _find_task(objective, tasks | {"aft": "interval"})
        estimator_type = _select_estimator_type(task, xgboost.XGBClassifier, xgboost.XGBRegressor, xgboost.XGBRanker)
        parameters = _XGBOOST | required.get(objective, {})
        estimator = estimator_type(objective=objective, max_depth=depth, **parameters)
        yield Case("XGBoost", f"{objective}-depth={depth}", estimator, task)


LIGHTGBM_OBJECTIVES = {
    "regression": "regression regression_l1 huber fair poisson quantile mape gamma tweedie",
    "binary-string": "binary",
    "multiclass-string": "multiclass multiclassova",
    "fraction": "cross_entropy cross_entropy_lambda",
    "ranking": "lambdarank rank_xendcg",
}
"""By task. LightGBM has no registry to query."""


def _list_lightgbm_objectives(depth):
    for task, objectives in LIGHTGBM_OBJECTIVES.items():
        estimator_type = _select_estimator_type(
            task, lightgbm.LGBMClassifier, lightgbm.LGBMRegressor, lightgbm.LGBMRanker
        )
        for objective in objectives.split():
            estimator = estimator_type(objective=objective, max_depth=depth, **_LIGHTGBM)
            yield Case("LightGBM", f"{objective}-depth={depth}", estimator, task)


CATBOOST_TASKS = {
    "Multi(Logloss|CrossEntropy)": "multilabel",
    "MultiRMSE": "multioutput",
    "MultiClass": "multiclass-string",
    "^(Logloss|Focal)": "binary-string",
    "^CrossEntropy": "binary",
    "Aft": "interval",
    "Pair|Query|Group|Rank|Stochastic|LambdaMart": "binary-ranking",
}
CATBOOST_PARAMETERS = {
    "Expectile": "alpha=0.3",
    "Focal": "focal_alpha=0.4;focal_gamma=2",
    "Huber": "delta=1",
    "Lq": "q=3",
    "MultiQuantile": "alpha=0.3,0.7",
    "StochasticRank": "metric=NDCG",
    "Tweedie": "variance_power=1.5",
}


def _list_catboost_objectives(depth):
    try:
        catboost.CatBoost({"loss_function": "Unknown"}).fit(FEATURES, _positive)
    except catboost.CatBoostError as error:  # it also lists metrics, which `fit` then rejects
        objectives = re.findall(r"'(\w+)'", str(error).partition("Valid options")[2])
    for objective in (name for name in objectives if "User" not in name):
        task = _find_task(objective, CATBOOST_TASKS)
        estimator_type = _select_estimator_type(
            task, catboost.CatBoostClassifier, catboost.CatBoostRegressor, catboost.CatBoostRanker
        )
        loss = ":".join(filter(None, [objective, CATBOOST_PARAMETERS.get(objective)]))
        estimator = estimator_type(loss_function=loss, depth=depth, **_CATBOOST)
        yield Case("CatBoost", f"{objective}-depth={depth}", estimator, task)
