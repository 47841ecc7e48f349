# vLLM beside the chart's daemon. Build the image from vLLM's own, with `pip install '.[cuda]'` of ucmd.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false # The Service below would set VLLM_PORT, which vLLM reads.
      securityContext:
        supplementalGroups: [2000]
      containers:
        - name: vllm
          image: vllm-with-ucmd
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --kv-transfer-config
            - '{"kv_connector":"ucmd","kv_role":"kv_both"}'
          env:
            - {name: UCM_SOCKET, value: /run/ucmd/ucmd.sock}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: ucmd, mountPath: /run/ucmd, readOnly: true}
      volumes:
        - name: ucmd
          hostPath: {path: /run/ucmd, type: DirectoryOrCreate}
---
# It has an address for each pod that is ready, for `ucmctl proxy --engine-dns vllm:8000`.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
