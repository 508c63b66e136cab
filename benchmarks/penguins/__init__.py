"""A scikit-learn pipeline on a real table, on batchline, MLflow and MLServer."""
