signature:
  inputs:
    - {name: embedding, datatype: FP32, shape: [384]}
  outputs:
    - {name: text_1, datatype: STRING, shape: [], optional: true}
    - {name: text_2, datatype: STRING, shape: [], optional: true}
    - {name: text_3, datatype: STRING, shape: [], optional: true}
