"""The thread pool, in LLVM IR over the C library.

One launch at a time owns the pool. It fills in `job` and then publishes `ticket`, one word that
holds how many workers may help and how many tasks are unclaimed. A thread claims a task by
lowering that word, and reads `job` only afterwards. A launch cannot end while a claim is open, so
`job` always belongs to the claim, however long the thread was away before it.

The caller takes tasks from the front and workers from the back. On two cores each then keeps to
its own half of the data from one kernel to the next.

A thread sleeps on its bell, a semaphore: unlike taking a mutex, ringing never waits for a thread
that has been descheduled. The sleeper raises its flag and then looks for work, and the waker
publishes work and then looks at the flag, all sequentially consistent, so one sees the other.
"""

from __future__ import annotations

import signal
import time
from string import Template

MAX_THREADS = 1024
SPIN_NANOSECONDS = 300_000

_POSIX_SEMAPHORES = """
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)

define internal void @bell_init(ptr %bell) nounwind {
  call i32 @sem_init(ptr %bell, i32 0, i32 0)
  ret void
}
define internal void @bell_wait(ptr %bell) nounwind {
  call i32 @sem_wait(ptr %bell)
  ret void
}
define internal void @bell_ring(ptr %bell) nounwind {
  call i32 @sem_post(ptr %bell)
  ret void
}
"""

# macOS has no unnamed POSIX semaphores, and libdispatch's do not work after a fork.
_MACH_SEMAPHORES = """
declare i32 @mach_task_self()
declare i32 @semaphore_create(i32, ptr, i32, i32)
declare i32 @semaphore_wait(i32)
declare i32 @semaphore_signal(i32)

define internal void @bell_init(ptr %bell) nounwind {
  %task = call i32 @mach_task_self()
  call i32 @semaphore_create(i32 %task, ptr %bell, i32 0, i32 0)
  ret void
}
define internal void @bell_wait(ptr %bell) nounwind {
  %port = load i32, ptr %bell
  call i32 @semaphore_wait(i32 %port)
  ret void
}
define internal void @bell_ring(ptr %bell) nounwind {
  %port = load i32, ptr %bell
  call i32 @semaphore_signal(i32 %port)
  ret void
}
"""

_POOL = """
; function, arguments, the workers' scratch, its stride
%Job = type { ptr, ptr, ptr, i64 }
; a flag that says "asleep", a semaphore
%Bed = type { i64, [15 x i64] }

@ticket = internal global i64 0, align 128  ; helpers << 48 | unclaimed tasks
@back = internal global i64 0, align 8  ; Workers have taken the tasks from here on.
@job = internal global %Job zeroinitializer, align 8
@unfinished = internal global i64 0, align 128
@owned = internal global i64 0, align 128
@workers = internal global i64 0, align 8
@beds = internal global [$max_threads x %Bed] zeroinitializer, align 128  ; 0 is the owner's.

declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sigdelset(ptr, i32)
declare i64 @llvm.smin.i64(i64, i64)

; Starts with no workers, which is also the state of a child after a fork.
define void @uopc_reset() nounwind {
  store i64 0, ptr @ticket
  store i64 0, ptr @owned
  store i64 0, ptr @workers
  call void @make_bed(i64 0)
  ret void
}

define internal void @make_bed(i64 %thread) nounwind {
  %asleep = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %bell = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  store i64 0, ptr %asleep
  call void @bell_init(ptr %bell)
  ret void
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %fraction = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

define internal i1 @may_claim(i64 %ticket, i64 %thread) nounwind {
  %helpers = lshr i64 %ticket, 48
  %unclaimed = shl i64 %ticket, 16
  %invited = icmp ule i64 %thread, %helpers
  %any = icmp ne i64 %unclaimed, 0
  %may = and i1 %invited, %any
  ret i1 %may
}

define internal i1 @claim(i64 %thread) nounwind {
entry:
  br label %look
look:
  %ticket = load atomic i64, ptr @ticket monotonic, align 8
  %may = call i1 @may_claim(i64 %ticket, i64 %thread)
  br i1 %may, label %try, label %end
try:
  %lower = sub i64 %ticket, 1
  %swap = cmpxchg weak ptr @ticket, i64 %ticket, i64 %lower acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %end, label %look
end:
  ret i1 %may
}

; The owner waits for the launch to finish, and a worker for a task.
define internal i1 @is_ready(i64 %thread) nounwind {
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %owner, label %worker
owner:
  %unfinished = load atomic i64, ptr @unfinished seq_cst, align 8
  %finished = icmp eq i64 %unfinished, 0
  ret i1 %finished
worker:
  %ticket = load atomic i64, ptr @ticket seq_cst, align 8
  %may = call i1 @may_claim(i64 %ticket, i64 %thread)
  ret i1 %may
}

; Spins, then sleeps. A wake-up with nothing to do only starts the spin again.
define internal void @wait_until_ready(i64 %thread) nounwind {
entry:
  %asleep = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %bell = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  %at_once = call i1 @is_ready(i64 %thread)
  br i1 %at_once, label %end, label %start
start:
  %began = call i64 @nanoseconds()
  br label %spin
spin:
  %turn = phi i64 [ 0, %start ], [ %next_turn, %relax ], [ 0, %check_clock ]
  %ready = call i1 @is_ready(i64 %thread)
  br i1 %ready, label %end, label %relax
relax:
  $pause
  %next_turn = add i64 %turn, 1
  %again = icmp ult i64 %next_turn, 64
  br i1 %again, label %spin, label %check_clock
check_clock:
  %now = call i64 @nanoseconds()
  %spent = sub i64 %now, %began
  %patient = icmp ult i64 %spent, $spin_nanoseconds
  br i1 %patient, label %spin, label %lie_down
lie_down:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %just_in_time = call i1 @is_ready(i64 %thread)
  br i1 %just_in_time, label %get_up, label %sleep
sleep:
  call void @bell_wait(ptr %bell)
  br label %get_up
get_up:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  br label %start
end:
  ret void
}

define internal void @wake(i64 %thread) nounwind {
  %asleep = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %flag = load atomic i64, ptr %asleep seq_cst, align 8
  %awake = icmp eq i64 %flag, 0
  br i1 %awake, label %end, label %take_flag
take_flag:
  %taken = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %too_late = icmp eq i64 %taken, 0
  br i1 %too_late, label %end, label %ring
ring:
  %bell = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  call void @bell_ring(ptr %bell)
  br label %end
end:
  ret void
}

define internal ptr @worker(ptr %number) nounwind {
entry:
  %thread = ptrtoint ptr %number to i64
  %place = sub i64 %thread, 1
  br label %idle
idle:
  call void @wait_until_ready(i64 %thread)
  %claimed = call i1 @claim(i64 %thread)
  br i1 %claimed, label %join, label %idle
join:
  %job = load %Job, ptr @job
  %function = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %all_scratch = extractvalue %Job %job, 2
  %stride = extractvalue %Job %job, 3
  %offset = mul i64 %place, %stride
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  br label %work
work:
  %done = phi i64 [ 1, %join ], [ %next_done, %work ]
  %after = atomicrmw sub ptr @back, i64 1 monotonic
  %task = sub i64 %after, 1
  call void %function(ptr %arguments, i64 %task, ptr %scratch)
  %next_done = add i64 %done, 1
  %more = call i1 @claim(i64 %thread)
  br i1 %more, label %work, label %report
report:
  %unfinished = atomicrmw sub ptr @unfinished, i64 %done seq_cst
  %last = icmp eq i64 %unfinished, %done
  br i1 %last, label %wake_owner, label %idle
wake_owner:
  call void @wake(i64 0)
  br label %idle
}

; A thread inherits its signal mask. Faults stay unblocked, so that their handlers can report them.
define internal i1 @start_worker(i64 %thread) nounwind {
  %handle = alloca i64
  %blocked = alloca [16 x i64]
  %before = alloca [16 x i64]
  call void @make_bed(i64 %thread)
  call i32 @sigfillset(ptr %blocked)
  $unblock_faults
  call i32 @pthread_sigmask(i32 $set_mask, ptr %blocked, ptr %before)
  %number = inttoptr i64 %thread to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %number)
  call i32 @pthread_sigmask(i32 $set_mask, ptr %before, ptr null)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

; Wakes or starts workers 1 to %helpers, or as many as the system allows.
define internal void @summon(i64 %helpers) nounwind {
entry:
  br label %each
each:
  %thread = phi i64 [ 1, %entry ], [ %following, %next ]
  %workers = load i64, ptr @workers
  %exists = icmp ule i64 %thread, %workers
  br i1 %exists, label %rouse, label %start
rouse:
  call void @wake(i64 %thread)
  br label %next
start:
  %started = call i1 @start_worker(i64 %thread)
  br i1 %started, label %count, label %end
count:
  store i64 %thread, ptr @workers
  br label %next
next:
  %following = add i64 %thread, 1
  %more = icmp ule i64 %following, %helpers
  br i1 %more, label %each, label %end
end:
  ret void
}

; While another Python thread owns the pool, the caller gets on with its tasks alone.
define internal void @launch(%Job %job, i64 %tasks, i64 %threads, ptr %scratch) nounwind {
entry:
  %function = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  br label %each
each:
  %first = phi i64 [ 0, %entry ], [ %second, %alone ]
  %left = sub i64 %tasks, %first
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %choose, label %end
choose:
  %team = call i64 @llvm.smin.i64(i64 %left, i64 %threads)
  %parallel = icmp sgt i64 %team, 1
  br i1 %parallel, label %take_pool, label %alone
take_pool:
  %was_owned = atomicrmw xchg ptr @owned, i64 1 acquire
  %free = icmp eq i64 %was_owned, 0
  br i1 %free, label %publish, label %alone
alone:
  call void %function(ptr %arguments, i64 %first, ptr %scratch)
  %second = add i64 %first, 1
  br label %each
publish:
  %helpers = sub i64 %team, 1
  %invitation = shl i64 %helpers, 48
  %ticket = or i64 %invitation, %left
  store %Job %job, ptr @job
  store atomic i64 %tasks, ptr @back monotonic, align 8
  store atomic i64 %left, ptr @unfinished monotonic, align 8
  store atomic i64 %ticket, ptr @ticket seq_cst, align 8
  call void @summon(i64 %helpers)
  br label %compete
compete:
  %task = phi i64 [ %first, %publish ], [ %next_task, %work ]
  %claimed = call i1 @claim(i64 0)
  br i1 %claimed, label %work, label %finish
work:
  call void %function(ptr %arguments, i64 %task, ptr %scratch)
  %next_task = add i64 %task, 1
  br label %compete
finish:
  %done = sub i64 %task, %first
  atomicrmw sub ptr @unfinished, i64 %done seq_cst
  call void @wait_until_ready(i64 0)
  store atomic i64 0, ptr @owned release, align 8
  br label %end
end:
  ret void
}
"""


def source(triple: str) -> str:
    """IR that defines `uopc_reset`, `launch` and the type `Job`."""
    faults = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL
    declaration, pause = _pause(triple)
    pool = Template(_POOL).substitute(
        max_threads=MAX_THREADS,
        spin_nanoseconds=SPIN_NANOSECONDS,
        clock=time.CLOCK_MONOTONIC,
        pause=pause,
        set_mask=int(signal.SIG_SETMASK),
        unblock_faults="\n  ".join(f"call i32 @sigdelset(ptr %blocked, i32 {n:d})" for n in faults),
    )
    semaphores = _MACH_SEMAPHORES if "apple" in triple else _POSIX_SEMAPHORES
    return declaration + semaphores + pool


def _pause(triple: str) -> tuple[str, str]:
    """The declaration and the call of the instruction that tells a core that it is spinning."""
    if triple.startswith("x86"):
        return "declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"
    if triple.startswith(("aarch64", "arm64")):
        return "declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"
    return "", ""
