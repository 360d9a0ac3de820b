; Opens and closes an exported model, and keeps its memory. module.py fills in the placeholders.

; data, dtype, rank, shape
%Tensor = type { ptr, i32, i32, ptr }
; address, capacity
%Block = type { ptr, i64 }
; the mapped weights, threads, which of its two sets of outputs comes next, its memory
%Model = type { ptr, i64, i64, [$blocks x %Block] }

@header = private constant $header
@started = internal global i64 0  ; 1 while the pool is being set up, and 2 after that

declare i32 @open(ptr, i32, ...)
declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @calloc(i64, i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i64 @llvm.smax.i64(i64, i64)
declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.ssub.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)

; These two round down, and give 0 for a divisor of 0.
define internal i64 @floor_modulo(i64 %x, i64 %y) nounwind {
  %by_zero = icmp eq i64 %y, 0
  %divisor = select i1 %by_zero, i64 1, i64 %y
  %rest = srem i64 %x, %divisor
  %signs = xor i64 %rest, %divisor
  %signs_differ = icmp slt i64 %signs, 0
  %is_inexact = icmp ne i64 %rest, 0
  %wraps = and i1 %signs_differ, %is_inexact
  %wrapped = add i64 %rest, %divisor
  %result = select i1 %wraps, i64 %wrapped, i64 %rest
  ret i64 %result
}

define internal i64 @floor_divide(i64 %x, i64 %y) nounwind {
  %by_zero = icmp eq i64 %y, 0
  %divisor = select i1 %by_zero, i64 1, i64 %y
  %rest = call i64 @floor_modulo(i64 %x, i64 %y)
  %multiple = sub i64 %x, %rest
  %quotient = sdiv i64 %multiple, %divisor
  %result = select i1 %by_zero, i64 0, i64 %quotient
  ret i64 %result
}

; The address of a block, once it has that many bytes, or 0. Its contents may be lost.
define internal i64 @reserve(ptr %model, i64 %number, i64 %nbytes) nounwind {
entry:
  %block = getelementptr %Model, ptr %model, i64 0, i32 3, i64 %number
  %capacity_at = getelementptr %Block, ptr %block, i64 0, i32 1
  %capacity = load i64, ptr %capacity_at
  %old = load ptr, ptr %block
  %wanted = call i64 @llvm.smax.i64(i64 %nbytes, i64 1)
  %fits = icmp sle i64 %wanted, %capacity
  br i1 %fits, label %end, label %grow
grow:
  call void @free(ptr %old)
  store %Block zeroinitializer, ptr %block
  %spare = lshr i64 %capacity, 2  ; So that slowly growing sizes seldom come here.
  %size = add i64 %wanted, %spare
  %is_large = icmp uge i64 %size, 2097152
  %alignment = select i1 %is_large, i64 2097152, i64 4096
  %error = call i32 @posix_memalign(ptr %block, i64 %alignment, i64 %size)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %keep
refuse:
  store ptr null, ptr %block
  ret i64 0
keep:
  store i64 %size, ptr %capacity_at
  %new = load ptr, ptr %block
  $ask_for_huge_pages
  br label %end
end:
  %address = load i64, ptr %block
  ret i64 %address
}

define internal void @start_pool() nounwind {
entry:
  %swap = cmpxchg ptr @started, i64 0, i64 1 acquire acquire
  %is_first = extractvalue { i64, i1 } %swap, 1
  br i1 %is_first, label %start, label %wait
start:
  call void @uopc_reset()
  call i32 @pthread_atfork(ptr null, ptr null, ptr @uopc_reset)
  store atomic i64 2, ptr @started release, align 8
  br label %wait
wait:
  %state = load atomic i64, ptr @started acquire, align 8
  %is_ready = icmp eq i64 %state, 2
  br i1 %is_ready, label %end, label %wait
end:
  ret void
}

; The mapping is private, so the state in it belongs to this model, and the rest is shared.
define ptr @${name}_open_v$version(ptr %result, ptr %path, i32 %wanted_threads) nounwind {
entry:
  store ptr null, ptr %result
  %wrong_cpu = call ptr @check_cpu()
  %can_run = icmp eq ptr %wrong_cpu, null
  br i1 %can_run, label %check_threads, label %refuse_cpu
refuse_cpu:
  ret ptr %wrong_cpu
check_threads:
  %is_negative = icmp slt i32 %wanted_threads, 0
  br i1 %is_negative, label %refuse_threads, label %open_file
refuse_threads:
  ret ptr $negative_threads
open_file:
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 0)
  %is_open = icmp sge i32 %file, 0
  br i1 %is_open, label %map, label %refuse_path
refuse_path:
  ret ptr $no_file
map:
  %size = call i64 @lseek(i32 %file, i64 0, i32 2)
  ; PROT_READ | PROT_WRITE, and MAP_PRIVATE
  %weights = call ptr @mmap(ptr null, i64 $nbytes, i32 3, i32 2, i32 %file, i64 0)
  call i32 @close(i32 %file)
  %is_mapped = icmp ne ptr %weights, inttoptr (i64 -1 to ptr)
  br i1 %is_mapped, label %check_size, label %refuse_path
check_size:
  %is_whole = icmp eq i64 %size, $nbytes
  br i1 %is_whole, label %check_header, label %unmap
check_header:
  %difference = call i32 @memcmp(ptr %weights, ptr @header, i64 $header_bytes)
  %is_ours = icmp eq i32 %difference, 0
  br i1 %is_ours, label %allocate, label %unmap
allocate:
  %model_bytes = ptrtoint ptr getelementptr (%Model, ptr null, i64 1) to i64
  %model = call ptr @calloc(i64 1, i64 %model_bytes)
  %has_memory = icmp ne ptr %model, null
  br i1 %has_memory, label %fill, label %unmap
unmap:
  %message = phi ptr [ $wrong_file, %check_size ], [ $wrong_file, %check_header ],
    [ $no_memory, %allocate ]
  call i32 @munmap(ptr %weights, i64 $nbytes)
  ret ptr %message
fill:
  %cores = call i64 @usable_cores()
  %given = zext i32 %wanted_threads to i64
  %is_default = icmp eq i64 %given, 0
  %threads = select i1 %is_default, i64 %cores, i64 %given
  %threads_at = getelementptr %Model, ptr %model, i64 0, i32 1
  store ptr %weights, ptr %model
  store i64 %threads, ptr %threads_at
  call void @start_pool()
  store ptr %model, ptr %result
  ret ptr null
}

define void @${name}_close_v$version(ptr %model) nounwind {
entry:
  %is_null = icmp eq ptr %model, null
  br i1 %is_null, label %end, label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %block = getelementptr %Model, ptr %model, i64 0, i32 3, i64 %number
  %address = load ptr, ptr %block
  call void @free(ptr %address)
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, $blocks
  br i1 %more, label %each, label %unmap
unmap:
  %weights = load ptr, ptr %model
  call i32 @munmap(ptr %weights, i64 $nbytes)
  call void @free(ptr %model)
  br label %end
end:
  ret void
}
