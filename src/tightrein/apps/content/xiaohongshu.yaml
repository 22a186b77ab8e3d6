# UNTRIED: nobody has run these against the real site, whose pages change often. Copy this file, check each line in
# your browser's developer tools, and name the copy in site.selectors. Values are Playwright selectors.
login_page: https://creator.xiaohongshu.com/login
logged_out: .login-box-container, .login-container  # shows only when a login is needed
captcha: '.red-captcha, #red-captcha, iframe[src*="captcha"]'  # shows only at a bot check

publish_page: https://creator.xiaohongshu.com/publish/publish
first_click: ['.creator-tab:has-text("上传图文")']  # clicked in order, before the upload
upload: input.upload-input
uploaded: .img-preview-area .pr  # one for each picture that has arrived
title: input[placeholder*="标题"]
body: .tiptap, .ql-editor
publish: button:has-text("发布"):not(:has-text("笔记"))
published: text=发布成功
# link: a.view-note  # leads to the new note. Without it, you are asked for the note's address.

note_pages: https://www.xiaohongshu.com/  # how a note's address begins. No other is opened.
note: .comments-container, .no-comments  # shows once the note and its comments have loaded
own_note: .note-container .edit-note  # only your own notes have it, such as a button to edit. No other is watched.
video: .note-container video  # only a video note has it
likes: .engage-bar .like-wrapper .count
comment: .parent-comment > .comment-item  # each comment, without the replies under it
comment_id: id  # the attribute that tells it from the others
author: .author .name  # this and the next three are inside a comment
text: .content
own: .author .tag:text-is("作者")  # only your own comments have it
reply: .reply
replying_to: .engage-bar .reply-content .reply  # ends with the name of the author being answered
reply_box: "#content-textarea"
reply_send: .engage-bar button.submit
reply_shown: .reply-container .content  # the text of each reply
