"""Records a version's answers, and proves that other packages or another device give the same."""

from workers.lifecycle.proof.proving import inherited_environment, load_proved, serving_environment

__all__ = ["inherited_environment", "load_proved", "serving_environment"]
