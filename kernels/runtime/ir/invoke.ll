; Calling a compiled kernel, `i32 entry(ptr buffers, ptr sizes, ptr context)`. Python, timing and export all come here.

%context = type { ptr, ptr, i64, ptr }  ; reserve, fork, threads, the borrowed arena

; The buffers of packed constants stand last among a kernel's buffers. They are cut from one block, at `offsets`,
; whose extra last entry is the block's size.
%kernel = type { ptr, ptr, i64, i64, i64, ptr, ptr }
;   run, prepare, threads, first packed buffer, their count, offsets, a meter of meter.ll or null

define internal i32 @invoke(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %reserve) {
  %context = alloca %context
  %limit = load atomic i64, ptr @thread_limit monotonic, align 8
  %allowed = call i64 @llvm.smin.i64(i64 %threads, i64 %limit)
  %fork.at = getelementptr %context, ptr %context, i64 0, i32 1
  %threads.at = getelementptr %context, ptr %context, i64 0, i32 2
  %loan = getelementptr %context, ptr %context, i64 0, i32 3
  store ptr %reserve, ptr %context
  store ptr @fork_jobs, ptr %fork.at
  store i64 %allowed, ptr %threads.at
  store ptr null, ptr %loan
  %status = call i32 %entry(ptr %buffers, ptr %sizes, ptr %context)
  call void @return_scratch(ptr %loan)
  ret i32 %status
}

; A meter that is switched on begins with the function that counts a call and makes it.
define internal i32 @invoke_metered(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %meter) {
  %absent = icmp eq ptr %meter, null
  br i1 %absent, label %plain, label %look
look:
  %count = load atomic ptr, ptr %meter acquire, align 8
  %off = icmp eq ptr %count, null
  br i1 %off, label %plain, label %counted
counted:
  %counted.status = call i32 %count(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %meter)
  ret i32 %counted.status
plain:
  %status = call i32 @invoke(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr @reserve)
  ret i32 %status
}

define internal ptr @reserve(ptr %context, i64 %bytes) {
  %none = icmp eq i64 %bytes, 0  ; some scratch is needed only at large sizes
  br i1 %none, label %nothing, label %borrow
nothing:
  ret ptr %context
borrow:
  %loan = getelementptr %context, ptr %context, i64 0, i32 3
  %block = call ptr @borrow_scratch(ptr %loan, i64 %bytes)
  ret ptr %block
}

; Packs the constant inputs into `block`, and completes `buffers` with the packed ones.
define i32 @tw_pack(ptr %kernel, ptr %buffers, ptr %sizes, ptr %block) {
entry:
  %fields = load %kernel, ptr %kernel
  %prepare = extractvalue %kernel %fields, 1
  %threads = extractvalue %kernel %fields, 2
  %first = extractvalue %kernel %fields, 3
  %count = extractvalue %kernel %fields, 4
  %offsets = extractvalue %kernel %fields, 5
  %packed = getelementptr ptr, ptr %buffers, i64 %first
  %none = icmp eq i64 %count, 0
  br i1 %none, label %nothing, label %cut
cut:
  %index = phi i64 [ 0, %entry ], [ %index.next, %cut ]
  %offset.at = getelementptr i64, ptr %offsets, i64 %index
  %offset = load i64, ptr %offset.at
  %buffer = getelementptr i8, ptr %block, i64 %offset
  %buffer.at = getelementptr ptr, ptr %packed, i64 %index
  store ptr %buffer, ptr %buffer.at
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %cut, label %fill
fill:
  %status = call i32 @invoke(ptr %prepare, i64 %threads, ptr %buffers, ptr %sizes, ptr @reserve)
  ret i32 %status
nothing:
  ret i32 0
}

; Runs a kernel. Constants that were not bound beforehand are packed for this call alone, into scratch.
define i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes) {
entry:
  %loan = alloca ptr
  store ptr null, ptr %loan
  %fields = load %kernel, ptr %kernel
  %run = extractvalue %kernel %fields, 0
  %threads = extractvalue %kernel %fields, 2
  %count = extractvalue %kernel %fields, 4
  %offsets = extractvalue %kernel %fields, 5
  %ready = icmp eq i64 %count, 0
  br i1 %ready, label %go, label %borrow
borrow:
  %bytes.at = getelementptr i64, ptr %offsets, i64 %count
  %bytes = load i64, ptr %bytes.at
  %block = call ptr @borrow_scratch(ptr %loan, i64 %bytes)
  %exhausted = icmp eq ptr %block, null
  br i1 %exhausted, label %done, label %pack
pack:
  %packing = call i32 @tw_pack(ptr %kernel, ptr %buffers, ptr %sizes, ptr %block)
  %packed = icmp eq i32 %packing, 0
  br i1 %packed, label %go, label %done
go:
  %meter = extractvalue %kernel %fields, 6
  %running = call i32 @invoke_metered(ptr %run, i64 %threads, ptr %buffers, ptr %sizes, ptr %meter)
  br label %done
done:
  %status = phi i32 [ 1, %borrow ], [ %packing, %pack ], [ %running, %go ]
  call void @return_scratch(ptr %loan)
  ret i32 %status
}
