# Training with one trainer for each GPU. Needs KubeRay 1.6 or later. Set the image and the paths.
# The job starts once one GPU node runs. --trainers then asks the autoscaler for the rest.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayvec-gpu
spec:
  jobId: rayvec # the head's preStop hook names it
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
          terminationGracePeriodSeconds: 120 # for the end of a round, and a checkpoint
          containers:
            - name: ray
              image: REGISTRY/rayvec-gpu:latest
              # Keys, where the service account does not give access. Never put them in the job's
              # env_vars, which anyone who sees the job can read.
              envFrom:
                - secretRef: { name: rayvec-storage, optional: true }
              # Deleting or suspending a RayJob does not wait for the job. This gives the driver
              # notice, and waits until it has written its checkpoint and ended.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - >-
                        ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                        --reason-message 'The pod is stopped.' --deadline-remaining-seconds 110;
                        ray job logs --follow rayvec >/dev/null || true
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
            terminationGracePeriodSeconds: 120
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: REGISTRY/rayvec-gpu:latest
                envFrom:
                  - secretRef: { name: rayvec-storage, optional: true }
                env:
                  # An evicted pod drains for so long, while its rows move to the others.
                  # Where the cloud's notice is shorter (30 s on GCP and Azure), give that.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
                resources: # the cores stream the corpus, and merge
                  requests: { cpu: "16", memory: 64Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "16", memory: 64Gi, nvidia.com/gpu: "1" }
