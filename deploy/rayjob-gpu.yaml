# Training with one trainer for each GPU. Needs KubeRay 1.6 or later. Set the image and the paths.
# The job starts once one GPU node runs. --trainers then asks the autoscaler for the rest.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayvec-gpu
spec:
  entrypoint: >-
    rayvec train s3://BUCKET/corpus --device cuda --dim 128 --trainers 2 --wait-seconds 600
    --output s3://BUCKET/runs/a
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"  # time for a checkpoint when the job is stopped
  backoffLimit: 3 # each retry resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token # KubeRay makes the token, and keeps it in a Secret
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: rayvec # one that may read and write the bucket
          containers:
            - name: ray
              image: REGISTRY/rayvec-gpu:latest
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1 # a RayJob waits for every one of these
        minReplicas: 1
        maxReplicas: 2
        template:
          spec:
            serviceAccountName: rayvec
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: REGISTRY/rayvec-gpu:latest
                resources: # the cores stream the corpus, and merge
                  requests: { cpu: "16", memory: 64Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "16", memory: 64Gi, nvidia.com/gpu: "1" }
