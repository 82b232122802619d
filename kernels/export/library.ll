; What an exported library adds to the runtime: starting on first use, and the checks before a call.
; `LIBRARY` becomes the library's name. cpu.py defines @cpu_features.
; Statuses: 0 done, 1 out of memory, 2 index out of range, 3 unsupported CPU, 4 bad argument.

@once = internal global i32 0
@features = internal global i128 0
@cores = internal global i64 1

@read_mode = private constant [3 x i8] c"re\00"
@two_numbers = private constant [8 x i8] c"%ld %ld\00"
@cpu_max = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@cfs_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@cfs_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"

declare i32 @fclose(ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @pthread_once(ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i64 @llvm.ctpop.i64(i64)

define void @LIBRARY_set_threads(i32 %threads) {
  call i32 @pthread_once(ptr @once, ptr @start)
  %cores = load i64, ptr @cores
  %wanted = sext i32 %threads to i64
  %fewer = call i64 @llvm.smin.i64(i64 %wanted, i64 %cores)
  %capped = icmp sgt i32 %threads, 0
  %limit = select i1 %capped, i64 %fewer, i64 %cores
  call void @tw_limit_threads(i64 %limit)
  ret void
}

define void @LIBRARY_shutdown() {
  call void @tw_stop_pool()
  call void @tw_trim_scratch(i64 0)
  ret void
}

; Not a constructor, so that the host's own constructors may call kernels, and loading the library does nothing.
define internal void @start() {
  %features = call i128 @cpu_features()
  store i128 %features, ptr @features
  %allowed = call i64 @affinity()
  %paid = call i64 @quota()
  %cores = call i64 @llvm.smin.i64(i64 %allowed, i64 %paid)
  store i64 %cores, ptr @cores
  call void @tw_limit_threads(i64 %cores)
  call i32 @pthread_atfork(ptr null, ptr null, ptr @tw_forget_pool)
  ret void
}

define internal i64 @affinity() {
entry:
  %set = alloca [64 x i64]
  call void @llvm.memset.p0.i64(ptr %set, i8 0, i64 512, i1 false)
  call i32 @sched_getaffinity(i32 0, i64 512, ptr %set)
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %next ]
  %count = phi i64 [ 0, %entry ], [ %count.next, %next ]
  %word.at = getelementptr i64, ptr %set, i64 %index
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %count.next = add i64 %count, %bits
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, 64
  br i1 %more, label %next, label %done
done:
  ret i64 %count.next
}

; The whole cores of the container's CPU quota, under either version of cgroups; very many if there is none.
define internal i64 @quota() {
  %numbers = alloca [3 x i64]
  %period.at = getelementptr i64, ptr %numbers, i64 1
  store i64 -1, ptr %numbers
  store i64 1, ptr %period.at
  call void @read_numbers(ptr @cfs_quota, ptr %numbers)
  call void @read_numbers(ptr @cfs_period, ptr %period.at)
  call void @read_numbers(ptr @cpu_max, ptr %numbers)
  %quota = load i64, ptr %numbers
  %period = load i64, ptr %period.at
  %divisor = call i64 @llvm.smax.i64(i64 %period, i64 1)
  %cores = sdiv i64 %quota, %divisor
  %limited = icmp sgt i64 %quota, 0
  %result = select i1 %limited, i64 %cores, i64 1024
  ret i64 %result
}

; Reads up to two numbers. Those that the file lacks keep their values.
define internal void @read_numbers(ptr %path, ptr %numbers) {
  %file = call ptr @fopen(ptr %path, ptr @read_mode)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  %second = getelementptr i64, ptr %numbers, i64 1
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two_numbers, ptr %numbers, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

; 0 if a kernel that `needs` these CPU features may run, else the status that says why not.
define internal i32 @admit(i128 %needs, i1 %bad) {
  call i32 @pthread_once(ptr @once, ptr @start)
  %features = load i128, ptr @features
  %present = and i128 %features, %needs
  %supported = icmp eq i128 %present, %needs
  %arguments = select i1 %bad, i32 4, i32 0
  %status = select i1 %supported, i32 %arguments, i32 3
  ret i32 %status
}

define internal i32 @call_if_admitted(i32 %admission, ptr %kernel, ptr %buffers, ptr %sizes) {
  %admitted = icmp eq i32 %admission, 0
  br i1 %admitted, label %go, label %refuse
go:
  %status = call i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes)
  ret i32 %status
refuse:
  ret i32 %admission
}

; Bound constants are one block: a frame (the kernel's buffers, then its sizes), the copies, then the packed buffers.
define internal ptr @new_constants(i32 %admission, i64 %bytes) {
  %block.at = alloca ptr
  %admitted = icmp eq i32 %admission, 0
  br i1 %admitted, label %ask, label %none
ask:
  %error = call i32 @posix_memalign(ptr %block.at, i64 64, i64 %bytes)
  %granted = icmp eq i32 %error, 0
  br i1 %granted, label %done, label %none
done:
  %block = load ptr, ptr %block.at
  ret ptr %block
none:
  ret ptr null
}

; Packs the constants and hands the block over; or, on any failure, null.
define internal i32 @finish_binding(i32 %admission, ptr %kernel, ptr %block, ptr %sizes, ptr %packed, ptr %result.at) {
entry:
  %nowhere = icmp eq ptr %result.at, null
  br i1 %nowhere, label %refused, label %clear
clear:
  store ptr null, ptr %result.at
  %none = icmp eq ptr %block, null
  br i1 %none, label %refused, label %pack
pack:
  %status = call i32 @tw_pack(ptr %kernel, ptr %block, ptr %sizes, ptr %packed)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %failed
done:
  store ptr %block, ptr %result.at
  ret i32 0
failed:
  call void @free(ptr %block)
  ret i32 %status
refused:
  %admitted = icmp eq i32 %admission, 0
  %reason = select i1 %admitted, i32 1, i32 %admission
  ret i32 %reason
}
