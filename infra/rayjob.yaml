# From FineWeb-Edu to GPT-2 124M under KubeRay, on a cluster that lasts as long as the job. Replace each YOUR_..., and
# see docs/cluster.md. The service account must be able to read and write the bucket, as through an EKS pod identity.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: quintain-pretrain
spec:
  entrypoint: python /opt/quintain/jobs/pretrain.py s3://YOUR_BUCKET/corpus.lance --out s3://YOUR_BUCKET/run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &labels
          labels: {app: quintain}
        spec:
          serviceAccountName: quintain
          containers:
            - name: head
              image: &image YOUR_REGISTRY/quintain:0.1.0
              env: &env
                - {name: AWS_REGION, value: us-east-1}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hugging-face, key: token, optional: true}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            serviceAccountName: quintain
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 14, memory: 48Gi}
      - groupName: h100
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            serviceAccountName: quintain
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 96, memory: 512Gi, nvidia.com/gpu: 8}
  submitterPodTemplate:
    metadata: *labels
    spec:
      restartPolicy: Never
      containers:
        - {name: submitter, image: *image}
---
# Whoever reaches Ray's ports can run code, so only the job's own pods and KubeRay's operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: quintain
spec:
  podSelector:
    matchLabels: {app: quintain}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: quintain}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
