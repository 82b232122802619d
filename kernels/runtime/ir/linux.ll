; The system calls and constants of Linux.

@monotonic_clock = internal constant i32 1  ; CLOCK_MONOTONIC
@set_signal_mask = internal constant i32 2  ; SIG_SETMASK
@large_page = internal constant i64 2097152

declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_yield()

define internal void @ask_for_large_pages(ptr %block, i64 %bytes) {
  call i32 @madvise(ptr %block, i64 %bytes, i32 14)  ; MADV_HUGEPAGE; a refusal does no harm
  ret void
}

define internal void @offer_core() {
  call i32 @sched_yield()
  ret void
}
