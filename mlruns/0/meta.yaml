artifact_location: file:///work/team/compat/mlruns/0
creation_time: 1798745505848
experiment_id: '0'
last_update_time: 1798745505848
lifecycle_stage: active
name: Default
