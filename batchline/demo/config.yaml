# measurements: sepal length, sepal width, petal length and petal width, in centimetres.
# probabilities: of setosa, versicolor and virginica.
examples:
  - {inputs: {measurements: [5.1, 3.5, 1.4, 0.2]}, outputs: {label: setosa}}
  - {inputs: {measurements: [5.7, 2.8, 4.1, 1.3]}, outputs: {label: versicolor}}
  - {inputs: {measurements: [7.7, 3.0, 6.1, 2.3]}, outputs: {label: virginica}}
