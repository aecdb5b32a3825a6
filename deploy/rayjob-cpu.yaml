# Training on CPUs, on two on-demand nodes and up to six spot nodes.
# The job starts once the on-demand nodes run. --trainers then asks the autoscaler for the rest.
# Needs KubeRay 1.6 or later. Set the image, the paths, and your cloud's node selectors.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayvec-cpu
spec:
  jobId: rayvec # the head's preStop hook names it
  entrypoint: >-
    rayvec train s3://BUCKET/corpus --config cluster --trainers 8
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
        num-cpus: "0" # keeps all work off the head
      template:
        spec:
          serviceAccountName: rayvec # one that may read and write the bucket
          terminationGracePeriodSeconds: 120 # for the end of a round, and a checkpoint
          nodeSelector:
            karpenter.sh/capacity-type: on-demand
          containers:
            - name: ray
              image: REGISTRY/rayvec:latest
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
      - groupName: on-demand
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels:
          market: on-demand # a Ray label, for --shard-labels
        template:
          spec:
            serviceAccountName: rayvec
            terminationGracePeriodSeconds: 120
            nodeSelector:
              karpenter.sh/capacity-type: on-demand
            containers:
              - name: ray
                image: REGISTRY/rayvec:latest
                envFrom:
                  - secretRef: { name: rayvec-storage, optional: true }
                env:
                  # An evicted pod drains for so long, while its rows move to the others.
                  # Where the cloud's notice is shorter (30 s on GCP and Azure), give that.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
                resources:
                  requests: { cpu: "16", memory: 64Gi }
                  limits: { cpu: "16", memory: 64Gi }
      - groupName: spot
        replicas: 0 # a RayJob waits for every one of these
        minReplicas: 0
        maxReplicas: 6
        labels:
          market: spot
        template:
          spec:
            serviceAccountName: rayvec
            terminationGracePeriodSeconds: 120
            nodeSelector:
              karpenter.sh/capacity-type: spot
            containers:
              - name: ray
                image: REGISTRY/rayvec:latest
                envFrom:
                  - secretRef: { name: rayvec-storage, optional: true }
                env:
                  # An evicted pod drains for so long, while its rows move to the others.
                  # Where the cloud's notice is shorter (30 s on GCP and Azure), give that.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
                resources:
                  requests: { cpu: "16", memory: 48Gi }
                  limits: { cpu: "16", memory: 48Gi }
