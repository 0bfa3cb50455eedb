# Two pods of a Kubernetes Indexed Job that train as one job, with a rank for each GPU.
# Change the image, the script and the GPUs. The number of pods stands in three places.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # so that each pod has a name: train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # more than muster's --grace
      containers:
        - name: train
          image: your-image
          command: [muster, run, --nnodes, "2", --master-addr, train-0.train, train.py]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm # a pod's own 64 MB is too little for NCCL and for data loaders
          emptyDir:
            medium: Memory
