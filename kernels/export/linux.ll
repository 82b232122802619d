; What an exported library asks of Linux.

@once = internal global i32 0  ; PTHREAD_ONCE_INIT

@read_mode = private constant [3 x i8] c"re\00"
@two_numbers = private constant [8 x i8] c"%ld %ld\00"
@cpu_max = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@cfs_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@cfs_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"

declare i32 @fclose(ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i64 @llvm.ctpop.i64(i64)

define internal i64 @usable_cores() {
  %allowed = call i64 @affinity()
  %paid = call i64 @quota()
  %cores = call i64 @llvm.smin.i64(i64 %allowed, i64 %paid)
  ret i64 %cores
}

define internal void @stay_loaded() {
  ret void  ; the linker's `-z nodelete` sees to it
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
