"""Records a version's answers, and proves that other packages or another device give the same."""

from workers.lifecycle.proof.inheritance import inherited_environment, inherited_releases
from workers.lifecycle.proof.proving import load_proved, serving_environment

__all__ = ["inherited_environment", "inherited_releases", "load_proved", "serving_environment"]
