"""hana-plus: closed-form transforms and estimators, refined by neural networks."""
