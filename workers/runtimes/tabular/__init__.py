"""Runs models of tables: scikit-learn, XGBoost and LightGBM."""
