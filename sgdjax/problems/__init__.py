"""Problems: data, a per-example loss, a regulariser and a starting point."""

from sgdjax.problems.base import Problem
from sgdjax.problems.composite import CompositeProblem, constrained, penalized
from sgdjax.problems.custom import LossProblem, ModelProblem, from_loss, from_model
from sgdjax.problems.functions import FunctionProblem, QuadraticProblem, from_function, quadratic
from sgdjax.problems.labels import LossChoice, loss_for
from sgdjax.problems.linear import LinearProblem, huber, logistic, poisson, ridge, softmax, svm
from sgdjax.problems.losses import Loss
from sgdjax.problems.modules import ModuleProblem, from_module
from sgdjax.problems.networks import cnn, mlp
from sgdjax.problems.storage import SparseMatrix

__all__ = [
    "CompositeProblem",
    "FunctionProblem",
    "LinearProblem",
    "Loss",
    "LossChoice",
    "LossProblem",
    "ModelProblem",
    "ModuleProblem",
    "Problem",
    "QuadraticProblem",
    "SparseMatrix",
    "cnn",
    "constrained",
    "from_function",
    "from_loss",
    "from_model",
    "from_module",
    "huber",
    "logistic",
    "loss_for",
    "mlp",
    "penalized",
    "poisson",
    "quadratic",
    "ridge",
    "softmax",
    "svm",
]
