; The system calls and constants of macOS.

@monotonic_clock = internal constant i32 8  ; CLOCK_UPTIME_RAW, since CLOCK_MONOTONIC counts whole microseconds
@set_signal_mask = internal constant i32 3  ; SIG_SETMASK
@large_page = internal constant i64 16384  ; Apple silicon's one size of page

define internal void @ask_for_large_pages(ptr %block, i64 %bytes) {
  ret void
}

; Here sched_yield lowers the caller's priority for up to a time slice, which is longer than most kernels take.
define internal void @offer_core() {
  ret void
}
