# The measurements are in centimetres.
signature:
  inputs:
    - name: measurements
      datatype: FP32
      shape: [4]
      columns: [sepal_length, sepal_width, petal_length, petal_width]
  outputs:
    - {name: label, datatype: STRING, shape: [], classes: [setosa, versicolor, virginica]}
    - {name: probabilities, datatype: FP32, shape: [3], classes: [setosa, versicolor, virginica]}
examples:
  - {inputs: {measurements: [5.1, 3.5, 1.4, 0.2]}, outputs: {label: setosa}}
  - {inputs: {measurements: [5.7, 2.8, 4.1, 1.3]}, outputs: {label: versicolor}}
  - {inputs: {measurements: [7.7, 3.0, 6.1, 2.3]}, outputs: {label: virginica}}
