; What the runtime needs of the C library. What differs by system is in linux.ll and macos.ll; source.py has @relax.

declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal i64 @nanoseconds() {
  %time = alloca [2 x i64]
  %clock = load i32, ptr @monotonic_clock
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; One turn of a waiting loop. Every 64th offers the core to another thread, which may be the one we wait for.
define internal i1 @back_off(i64 %turn) {
  %phase = and i64 %turn, 63
  %due = icmp eq i64 %phase, 63
  br i1 %due, label %yield, label %spin
spin:
  call void @relax()
  ret i1 false
yield:
  call void @offer_core()
  ret i1 true
}

; Arenas and workers each begin with a flag that one caller at a time may hold.
define internal i1 @try_claim(ptr %flag) {
  %swap = cmpxchg ptr %flag, i32 0, i32 1 acquire monotonic
  %won = extractvalue { i32, i1 } %swap, 1
  ret i1 %won
}

define internal void @unclaim(ptr %flag) {
  store atomic i32 0, ptr %flag release, align 4
  ret void
}
