def generation(): return 0
def choose_schedules(kernels, target):
    from uopc import settings
    return {k.ast: () if settings.current().noopt else None for k in kernels}
