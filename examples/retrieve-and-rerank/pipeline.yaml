apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata:
  name: search
spec:
  steps:
    - name: embed
      tensorMap: {search.inputs.query: text}
    # It leaves out the candidates that are not near enough, and their steps do not run.
    - name: retrieve
      inputs: [embed]
    - name: rerank-1
      model: rerank
      inputs: [search.inputs.query, retrieve.outputs.text_1]
      tensorMap: {retrieve.outputs.text_1: text}
    - name: rerank-2
      model: rerank
      inputs: [search.inputs.query, retrieve.outputs.text_2]
      tensorMap: {retrieve.outputs.text_2: text}
    - name: rerank-3
      model: rerank
      inputs: [search.inputs.query, retrieve.outputs.text_3]
      tensorMap: {retrieve.outputs.text_3: text}
    - name: choose
      inputs: [retrieve, rerank-1, rerank-2, rerank-3]
      inputsJoinType: outer
      tensorMap:
        rerank-1.outputs.score: score_1
        rerank-2.outputs.score: score_2
        rerank-3.outputs.score: score_3
  output:
    steps: [choose]
