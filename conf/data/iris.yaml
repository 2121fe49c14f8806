# scikit-learn's copy of Fisher's irises, with the species as the label.
name: iris
