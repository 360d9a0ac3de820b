"""Every workload, by name. All are in float32."""

from bench.workloads import arrays, layers, products, resnet, training, windows

WORKLOADS = {
    workload.name: workload
    for family in (products, windows, layers, arrays, resnet, training)
    for workload in family.WORKLOADS
}
