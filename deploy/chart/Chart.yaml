apiVersion: v2
name: ucmd
description: A KV-cache daemon for LLM inference, on each node
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
