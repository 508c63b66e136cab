apiVersion: v2
name: batchline
description: A model registry that serves what it registers, with workers that scale on their backlog.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
