# The defaults stand in for the branches that did not run.
signature:
  inputs:
    - {name: text_1, datatype: STRING, shape: []}
    - {name: text_2, datatype: STRING, shape: [], default: ""}
    - {name: text_3, datatype: STRING, shape: [], default: ""}
    - {name: score_1, datatype: FP32, shape: []}
    - {name: score_2, datatype: FP32, shape: [], default: -1000}
    - {name: score_3, datatype: FP32, shape: [], default: -1000}
  outputs:
    - {name: answer, datatype: STRING, shape: []}
    - {name: score, datatype: FP32, shape: []}
